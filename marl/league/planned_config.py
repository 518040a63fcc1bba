"""The settings that a planned run would train with, found without starting it."""

from marl.runs.plan import Plan
from marl.runs.run_config import RunConfig
from marl.training.defaults import with_surveyed_defaults
from marl.worlds import EnvSource


def planned_config(plan: Plan) -> RunConfig:
    """With the defaults that its Trainer or its League would choose. Workers stay open."""
    config, given = plan.run_config, plan.arguments
    # These two imports load torch, which a plain Trainer's defaults do not need.
    if config.run.start_from:
        from marl.training.launch import with_stored_net

        config = with_stored_net(config, "net" in given)
    if config.league:
        from marl.league.defaults import with_league_defaults

        return with_league_defaults(config, given, has_opponents=bool(config.opponents))[0]
    source = EnvSource(config.env, config.env_args, config.mask)
    return with_surveyed_defaults(config, source, given)
