"""Reads the steps' stored outputs without the tasks."""

from grms_luigi.storage import get_storage


def list_files_recursively(directory):
    for entry in get_storage(directory).list_entries(directory):
        if entry.is_directory:
            yield from list_files_recursively(entry.path)
        else:
            yield entry.path


def read_manifests(cluster):
    """Return the JSON of each finished output's manifest in the cluster's workdir, by task class name."""
    manifests = {}
    for path in list_files_recursively(f"{cluster}/work"):
        *_, directory_name, file_name = path.split("/")
        is_temporary = directory_name == "output"
        if file_name == "_manifest.json" and not is_temporary:
            manifests[directory_name.partition("-")[0]] = get_storage(path).read_json(path)
    return manifests
