"""What is known of the services that a job talks to, for one that runs without the network."""

# Without its switch, the Hub's client tries for minutes before it uses its cache, and W&B ends the job.
OFFLINE_SWITCHES = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}

# They keep nothing of a job's: unleak's supervisor, the lookup of users, the GPU driver's helpers, and the display.
_HARMLESS_SOCKETS = (
    b"unleak-",
    b"/run/nscd/",
    b"/run/nslcd/",
    b"/run/systemd/userdb/",
    b"/var/lib/sss/pipes/",
    b"/run/nvidia",
    b"/tmp/nvidia-mps/",
    b"/tmp/.X11-unix/",
)


def is_harmless_socket(name: bytes) -> bool:
    """By its real path, or its abstract name."""
    return name.startswith(_HARMLESS_SOCKETS)
