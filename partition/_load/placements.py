from partition._load.placement import Placement

__all__ = ["Placement"]
