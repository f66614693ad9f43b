"""Nets that were trained on ImageNet, written as Caffe's files."""
