"""The machine: devices, hosts, the process's settings, files, caches and downloads."""
