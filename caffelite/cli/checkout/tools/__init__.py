"""The programs of Caffe's and SSD's builds that are not commands of caffelite. Each is a module like a command's."""
