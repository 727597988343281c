"""What `python -m fastdeploy_moe bench` and the benchmark scripts share."""
