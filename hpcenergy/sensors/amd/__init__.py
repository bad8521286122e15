"""AMD GPUs, through amdsmi or the kernel's files."""
