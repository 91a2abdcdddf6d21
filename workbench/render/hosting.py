"""Tell which service hosts this notebook, and so who can reach a port of its machine."""

import os

# Each service by a variable that it sets. Kaggle's image is built on Colab's, so it comes first.
_SERVICES = {
    "KAGGLE_KERNEL_RUN_TYPE": "Kaggle",
    "COLAB_RELEASE_TAG": "Colab",
    "CODESPACES": "Codespaces",
    "JUPYTERHUB_USER": "JupyterHub",
}


def hosting_service() -> str | None:
    return next((name for variable, name in _SERVICES.items() if os.environ.get(variable)), None)


def reach_note(host: str, *, is_loopback: bool, has_key: bool) -> str | None:
    """Say who can reach an endpoint on `host`. On one's own computer, a loopback address needs no words."""
    service = hosting_service()
    if service in ("Colab", "Kaggle"):
        even = "" if is_loopback else f", although it listens on {host}"
        return (
            f"Only code in this {service} runtime can reach it{even}, or a tunnel that you start there. "
            "A program on your own computer cannot: the address is that of the runtime's machine."
        )
    if not is_loopback:
        return f"It listens on {host}, over plain HTTP."
    if service == "Codespaces":
        return "The address is the codespace's. Your own computer reaches it only through a forwarded port."
    if service == "JupyterHub" or os.environ.get("SSH_CONNECTION"):
        way = "jupyter-server-proxy" if service else "a forwarded port"
        others = "but need the key" if has_key else "with no key"
        return (
            f"The address is that of the kernel's machine. Your own computer reaches it only through {way}. "
            f"That machine's other users can reach it, {others}."
        )
    return None
