"""What the library costs: the time of a short run, and the disk that a long thread takes."""
