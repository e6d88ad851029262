"""Clients that arrive at a steady rate, give up after a time, and keep their own count."""

import threading
import time
from collections import Counter
from typing import Any

import requests


def ask(url: str, body: dict[str, Any], patience: float, *, presses_stop: bool = False) -> str:
    """Sends one request, and returns its outcome as the client sees it."""
    has_token = False
    with requests.Session() as session:
        session.trust_env = False
        try:
            with session.post(url, json=body, timeout=patience, stream=True) as reply:
                if reply.status_code != 200:
                    return "invalid" if 400 <= reply.status_code < 429 else "failed"
                for number, _ in enumerate(reply.iter_content(None)):
                    has_token = True
                    if presses_stop and number == 3:
                        return "cancelled"
        except requests.RequestException:
            return "cancelled" if has_token else "abandoned"
    return "finished"


class Clients:
    def __init__(
        self, url: str, bodies: list[dict[str, Any]], rate: float, patience: float, most: int
    ) -> None:
        """They send the bodies in turn, and at most `most` requests."""
        self._url, self._bodies, self._patience = url, bodies, patience
        self._outcomes: list[str] = []
        self._requests: list[threading.Thread] = []
        self._stopping = threading.Event()
        self.began = time.monotonic()
        self._arrivals = threading.Thread(target=self._arrive, args=(rate, most), daemon=True)
        self._arrivals.start()

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(self._outcomes)

    def stop(self) -> Counter[str]:
        self._stopping.set()
        return self.wait()

    def wait(self) -> Counter[str]:
        self._arrivals.join()
        for request in self._requests:
            request.join()
        return self.outcomes

    def _arrive(self, rate: float, most: int) -> None:
        for number in range(most):
            if self._stopping.wait(self.began + number / rate - time.monotonic()):
                return
            body = self._bodies[number % len(self._bodies)]
            self._requests.append(threading.Thread(target=self._ask, args=(body,), daemon=True))
            self._requests[-1].start()

    def _ask(self, body: dict[str, Any]) -> None:
        self._outcomes.append(ask(self._url, body, self._patience))
