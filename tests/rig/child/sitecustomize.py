"""Python runs this at the start of a child process, to install the CUDA emulator there."""

from tests import rig

rig.install()
