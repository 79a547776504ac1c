"""Task suites, and the stepping of many environments. Importing this registers every task with Gymnasium."""

try:
    from cenra_envs.catalog import load_suite
    from cenra_envs.datasets import EpisodeRecorder
    from cenra_envs.errors import Stop
    from cenra_envs.outside import GymSuite
    from cenra_envs.suite import Suite
    from cenra_envs.vector import Step, VectorEnvs
    from cenra_envs.wrapper import KnowledgeReward
except KeyboardInterrupt:  # every command imports this first, and torch takes seconds
    raise SystemExit("interrupted") from None

__all__ = ["EpisodeRecorder", "GymSuite", "KnowledgeReward", "Step", "Stop", "Suite", "VectorEnvs", "load_suite"]
