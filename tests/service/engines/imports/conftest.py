from tests.support.desk import desk, folder

__all__ = ["desk", "folder"]
