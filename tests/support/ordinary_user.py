"""Rules that Windows has for an ordinary user, and Wine lacks. tests/windows.py installs them in each Python."""

import errno
import os
import stat


def refuse_link(source, link, *arguments, **options):
    """Wine's raises nothing, and leaves no file."""
    raise OSError(errno.EINVAL, "客户端没有所需的特权。", os.fspath(source), 1314, os.fspath(link))


def is_read_only(path):
    return os.path.isfile(path) and not os.lstat(path).st_mode & stat.S_IWRITE  # noqa: PTH113 - keeps start-up light


def keeping_read_only_files(function):
    """`os.replace` or `os.unlink`, whose last path is neither replaced nor deleted if it is read-only."""

    def call(*paths, **options):
        if is_read_only(paths[-1]):
            first, *other = map(os.fspath, paths)
            raise PermissionError(errno.EACCES, "拒绝访问。", first, 5, *other)
        return function(*paths, **options)

    return call


def install():
    os.symlink = refuse_link
    for name in ("replace", "unlink", "remove"):
        setattr(os, name, keeping_read_only_files(getattr(os, name)))
