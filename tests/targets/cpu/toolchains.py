"""The compilers and emulators besides the machine's own, which `.ci/system-tools` installs."""

import platform

#: For `make check`. On an Arm machine, its own compiler serves.
ARM = ["CC=aarch64-linux-gnu-gcc", "LDFLAGS=-static"] if platform.machine() == "x86_64" else []
ARM += ["RUN=qemu-aarch64"]
