"""Describe a reinforcement-learning model once; get equal native models in torch, TensorFlow and NumPy."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
