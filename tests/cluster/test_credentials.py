import subprocess
import sys


def test_the_command_writes_a_private_file_once(tmp_path):
    def write(name):
        command = [sys.executable, "-m", "findling.cluster.credentials", tmp_path / name]
        subprocess.run(command, check=True, umask=0)
        return (tmp_path / name).read_text()

    assert write("one.pem") == write("one.pem") != write("other.pem")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 2
