"""Reinforcement learning with worker groups: generators play, a learner learns, and a controller connects them."""

from .pipeline import balance_pole

__all__ = ["balance_pole"]
