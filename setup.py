"""Hands the version and the dependencies in settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    version=settings["version"],
    python_requires=">=" + settings["min_python"],
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("slurm", "tensorboard", "dev")},
)
