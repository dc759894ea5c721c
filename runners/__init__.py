"""Runs pools of ranks under torchrun's elastic agent. Nothing here knows about clipping.

    pytest ── launcher (torch imported once) ── launcher per subject ── agent per pool and node ── ranks

Each arrow is a fork, so replacing ranks costs a fraction of a cold start. Each launcher has siblings with other
hash seeds, and a pool's ranks are spread over them.
"""
