from mat_files import save_mat  # noqa: F401
