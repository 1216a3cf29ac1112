"""What `gpu_mat.configure` has set."""

socket_dir: str | None = None
