"""The entry point that FastDeploy loads. While the plug-in is off, it imports nothing of ours."""

import os


def register() -> None:
    if os.environ.get("FASTDEPLOY_MOE_PLUGIN") == "1":
        from fastdeploy_moe.integrations.fastdeploy import install

        install()
