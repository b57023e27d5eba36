"""Links that let one process stand for several ranks. Their meetings run, but never wait."""

import torch

from bringup.kernels.all_to_all import Link, Mailbox, Sizes


def loopback(sizes: Sizes, device: str) -> Link:
    """What it sends to each peer comes back as if from that peer."""
    own = Mailbox.within(torch.zeros(sizes.mailbox_bytes, dtype=torch.uint8, device=device), sizes)
    return Link.between(sizes, own, [(own, peer) for peer in range(sizes.ranks)], seconds=1)


def virtual_ranks(sizes: Sizes, device: str) -> list[Link]:
    """On one stream, all must dispatch before any reads, and likewise combine."""
    alone, links = [loopback(sizes, device) for _ in range(sizes.ranks)], []
    for rank, own in enumerate(alone):
        link = Link.between(sizes, own.mailbox, [(peer.mailbox, rank) for peer in alone], seconds=1)
        own_flags = own.peers.flags + (own.places - link.places) * own.mailbox.flags.itemsize
        links.append(link._replace(peers=link.peers._replace(flags=own_flags)))
    return links
