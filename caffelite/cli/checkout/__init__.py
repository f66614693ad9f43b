"""What `caffelite adopt` writes into a checkout of Caffe, and the code that those files run.

Adopted checkouts outlive upgrades of caffelite, and their files call `programs.start` and `package.take_over`.
"""
