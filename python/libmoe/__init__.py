"""libmoe, a portable Mixture-of-Experts runtime.

`libmoe.torch` has the operations, `libmoe.transformers` puts them under Hugging Face models, and
`libmoe.compat` stands in for the functions of other MoE libraries.
"""

from libmoe._library import Error, Status, version

__all__ = ["Error", "Status"]
__version__ = version()
