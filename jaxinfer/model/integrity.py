"""Checking the weights against the checkpoint's digest, while they load."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax

from jaxinfer.platform import cluster
from jaxinfer_convert.digest import DigestTerms
from jaxinfer_convert.dummy import DummyCheckpoint
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


class DigestCheck:
    """It checks the arrays that are served, and so covers the way from the disk to the device."""

    def __init__(self, checkpoint: Checkpoint, threads: Executor, devices: Sequence[Any]) -> None:
        self._checkpoint = checkpoint
        self._threads = threads
        self._devices = devices
        self._terms = DigestTerms(checkpoint.spec.parameters())
        self._pending: list[tuple[bool, Future[int]]] = []
        # The XOR of the terms of parameters that every host reads whole, and of this host's shards.
        self._replicated = self._sharded = 0

    def add(self, arrays: dict[str, jax.Array]) -> None:
        """Waits for the batch before, so that no more than one is kept in memory."""
        self._collect()
        if self._checkpoint.manifest.digest:
            self._pending = [
                (array.is_fully_replicated, self._threads.submit(self._terms.of, path, array))
                for path, array in arrays.items()
            ]

    def finish(self) -> None:
        """Every host must call this, once all parameters are added. All reach the same verdict."""
        self._collect()
        path, expected = self._checkpoint.path, self._checkpoint.manifest.digest
        if isinstance(self._checkpoint, DummyCheckpoint):
            logger.warning("The weights are random (--load-format dummy) until they are updated")
            return
        if not expected:
            logger.warning("%s has no digest, so its weights are not verified", path)
            return
        everyone = cluster.gather([self._replicated, self._sharded], self._devices)
        replicated, sharded = zip(*everyone, strict=True)
        if wrong := {self._terms.digest(own, *sharded) for own in replicated} - {expected}:
            where = ", on this host or another," if len(sharded) > 1 else ""
            cause = f"the weights in params/{where} have the digest {min(wrong)}, not {expected}"
            raise DamagedCheckpoint(path, cause, found_by_all_hosts=True)

    def _collect(self) -> None:
        for is_replicated, term in self._pending:
            if is_replicated:
                self._replicated ^= term.result()
            else:
                self._sharded ^= term.result()
        self._pending = []
