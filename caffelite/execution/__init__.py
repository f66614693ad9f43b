"""Runs a wired net: records its layers, has a back end compile them, and keeps the blobs in step."""
