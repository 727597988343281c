"""What `python -m fastdeploy_moe` can do."""
