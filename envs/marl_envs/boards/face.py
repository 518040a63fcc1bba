"""The AEC face of a board game, which behaves as PettingZoo's classic games do."""

from typing import TYPE_CHECKING, Any

from marl_envs.one_world import Report
from marl_envs.pettingzoo_adapters import AECFace

if TYPE_CHECKING:
    from marl_envs.boards.game import BoardGame


class BoardFace(AECFace):
    """Anyone may observe at any time. The mask is in the observation of the selected agent."""

    native: "BoardGame"

    def observe(self, agent: str) -> dict[str, Any]:
        self._require_started("observe")
        game = self.native
        if agent not in game.possible_agents:
            raise KeyError(f"{agent!r} is no agent of {game.name}: {game.possible_agents}")
        view = game.observations(game.states, game.possible_agents.index(agent))["observation"]
        mask = game._legal(game.states, finished_too=True) & (agent == self.agent_selection)
        return {"observation": view[0].copy(), "action_mask": mask[0].astype("int8")}

    def _take(self, report: Report) -> None:
        report.infos = {agent: {} for agent in report.infos}
        super()._take(report)
        if not report.acting:
            self.agent_selection = self.native.possible_agents[-1 - self.native.states[0, -1]]
