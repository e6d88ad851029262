"""`enginewatch discover`"""

from agent.cli.options import common as options


def discover(json: options.Json = False) -> None:
    """List the engines that are running on this machine, with their addresses and logs.

    Example: enginewatch discover --json
    """
    from agent.cli.views import output
    from agent.cli.views.engines import describe_engines
    from agent.host.discovery.scan import Discovery

    engines = Discovery().scan()
    if json:
        output.print_json({"engines": engines})
    else:
        print(describe_engines(engines))
