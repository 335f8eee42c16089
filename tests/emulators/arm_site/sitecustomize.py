"""Python runs this first when its folder is on PYTHONPATH, so child processes get ARM too."""

from tests.emulators.arm_host import become_arm

become_arm()
