"""A real Ray cluster on the hosts of a `Network`. Ray probes its surroundings, so it never runs elsewhere."""

import secrets
import sys

from tests.kit import alive, wait_until

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # Fewer and quieter processes, since all nodes share one machine.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # A node counts as dead after about 25 s instead of a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
}
# The command's own `main`, with a lease that a test can wait for.
_COMMAND = """
import loader_server.cluster.actors as actors, loader_server.cli.main as commands
actors.LEASE_SECONDS = 8
commands.main()
"""


class RayCluster:
    """It ends with its network. The head has no CPUs."""

    def __init__(self, network):
        self.network, self.folder, self.local = network, network.folder, network.local
        self._environment = {**network.environment, **_ENVIRONMENT, "RAY_AUTH_TOKEN": secrets.token_hex()}
        self.head = network.add("head")
        self.address = f"{self.head.ip}:6379"
        options = ["--head", "--include-dashboard=false", "--num-cpus=0", f"--temp-dir={self.local}/ray"]
        assert self._start_ray(self.head, options).wait(90) == 0, "the head did not start"

    def add(self, name, cpus=1, hidden=(), options=()):
        """A worker node, which sees nothing in the `hidden` folders. It joins in the background."""
        host = self.network.add(name)
        for folder in hidden:
            host.run("mount", "-t", "tmpfs", "none", folder)
        self._start_ray(host, [f"--address={self.address}", f"--num-cpus={cpus}", *options])
        return host

    def remove(self, host):
        """A raylet that is asked to stop tells the head, which would otherwise have to find out."""
        raylets = host.processes("raylet/raylet")
        for raylet in raylets:
            raylet.terminate()
        wait_until(lambda: not any(map(alive, raylets)), 60)
        host.kill()

    def serve(self, config, *options):
        """Start `loader-server --ray` on the head. The process that this gives writes to its `log`."""
        path = self.folder / "head" / f"command-{len(list(self.folder.glob('head/command-*')))}.log"
        arguments = ["--config", config, "--ray", self.address, *options]
        with path.open("w") as log:
            command = self.head.start(
                sys.executable, "-c", _COMMAND, *arguments, stdout=log, stderr=log, env=self._environment
            )
        command.log = path
        return command

    def python(self, script):
        """Run a Ray driver on the head, and give what it printed."""
        start = f"import ray; ray.init({self.address!r}, logging_level='ERROR', log_to_driver=False)\n"
        return self.head.run(sys.executable, "-c", start + script, env=self._environment)

    def _start_ray(self, host, options):
        common = [f"--node-ip-address={host.ip}", "--object-store-memory=80000000", "--disable-usage-stats"]
        # Only the command may read the key file: nodes must be given the key.
        environment = {**self._environment, "XDG_CONFIG_HOME": str(self.local / "config")}
        with (self.folder / host.name / "start.log").open("w") as log:
            command = [sys.executable, "-m", "ray.scripts.scripts", "start", *common, *options]
            return host.start(*command, stdout=log, stderr=log, env=environment)
