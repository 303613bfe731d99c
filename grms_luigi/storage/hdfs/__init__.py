"""Storage on HDFS, through snakebite and WebHDFS or through the `hadoop` command."""
