"""The process that gives a guest its job and holds it to its limits."""

import json
import marshal

from redink.sandbox.channel import Closed
from redink.sandbox.host import Host
from redink.sandbox.meter import OverLimit, TimedOut

MAX_REPLY = 8 << 20


def supervise(job: bytes, host: Host) -> bytes:
    """The guest's reply, unread, or as a JSON string why there is none."""
    request, seconds = marshal.loads(job)
    guest = host.start_guest()
    guest.meter.allow(seconds)
    try:
        guest.send(request)
        return guest.receive(MAX_REPLY)
    except TimedOut:
        problem = f"it was still running after {seconds:g} seconds"
    except OverLimit as error:
        problem = f"it {error}"
    except Closed:
        problem = "it ended its own process"
    return json.dumps(problem).encode()
