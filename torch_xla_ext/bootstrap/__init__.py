"""How the ranks of a job first find each other: addresses, stores and the handshake."""
