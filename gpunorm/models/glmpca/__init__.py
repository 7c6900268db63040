"""GLM-PCA (Townes, Hicks, Aryee and Irizarry 2019)."""

from gpunorm.models.glmpca.fit import glm_pca
from gpunorm.models.glmpca.result import GLMPCA

__all__ = ["GLMPCA", "glm_pca"]
