"""The default embedding: principal components that do not follow the cells' depth."""

from gpunorm.models.embedding.fit import embed
from gpunorm.models.embedding.result import Embedding

__all__ = ["Embedding", "embed"]
