import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def busy(clients, request, pause=0.0):
    """Each client repeats `request(its number)`. Yields the list that the results are added to."""
    results, done = [], threading.Event()

    def repeat(number):
        while not done.wait(pause):
            results.append(request(number))

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(repeat, number) for number in range(clients)]
        try:
            yield results
        finally:
            done.set()
            for future in futures:
                future.result()
