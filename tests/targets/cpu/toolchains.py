"""The compilers and emulators besides the machine's own, which `.ci/system-tools` installs."""

import platform

#: For `make check`. On an Arm machine, its own compiler serves.
ARM = ["CC=aarch64-linux-gnu-gcc", "LDFLAGS=-static", "RUN=qemu-aarch64"]
ARM *= platform.machine() == "x86_64"
