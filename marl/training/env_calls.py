"""`call_envs`: reaching the envs of every rank."""

import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marl.errors import EnvError, MarlError, SettingsError
from marl.training.rank_sync import RankSync
from marl.worlds import Worlds
from marl.worlds.workers.serialization import dumps

if TYPE_CHECKING:
    from marl.distributed.communicator import Communicator

_REMEDY = "Pass plain values and arrays"


class EnvCalls:
    """Any rank may call. The others join in when they next wait for it."""

    def __init__(self, worlds: Worlds, comm: "Communicator", rank_sync: RankSync) -> None:
        self._worlds, self._comm, self._rank_sync = worlds, comm, rank_sync
        rank_sync.join_env_call = lambda: self._exchange(None)

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(name, str):
            raise SettingsError(f"call_envs takes the name of the env's method, not {name!r:.100}")
        if self._comm.size == 1:
            return self._worlds.call(name, *args, **kwargs)
        request = dumps((name, args, kwargs), "the call cannot be sent to other ranks", _REMEDY)
        self._rank_sync.announce_env_call()
        answers = []
        for rank, (error, sent) in enumerate(self._exchange(request)):
            if error is not None:
                raise error(f"rank {rank}: {sent}" if rank != self._comm.rank else sent)
            answers += pickle.loads(sent)
        return answers

    def _exchange(self, own: bytes | None) -> list[tuple[type[MarlError] | None, Any]]:
        """Ranks that run the same script ask the same at once, and then each env is called once."""
        requests = dict.fromkeys(filter(None, self._comm.gather(own)))
        replies = self._comm.gather({request: self._reply(request) for request in requests})
        return [] if own is None else [by_request[own] for by_request in replies]

    def _reply(self, request: bytes) -> tuple[type[MarlError] | None, Any]:
        try:
            name, args, kwargs = pickle.loads(request)
            answers = self._worlds.call(name, *args, **kwargs)
            return None, dumps(answers, "the answers cannot be sent to other ranks", _REMEDY)
        except Exception as error:
            return SettingsError if isinstance(error, SettingsError) else EnvError, str(error)
