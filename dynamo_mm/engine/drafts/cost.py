"""What a drafted token adds to a decode step, fitted to the latest steps of a like batch."""

_SMOOTHING = 0.03
# Without steps that differ in their drafts, the fit has nothing to go by and keeps its slope.
_STEADINESS = 0.5
# The slope drifts back to the first estimate, or one bad spell would end drafting for good.
_FORGETTING = 0.004
# A step of one token takes about as long as so many more would add.
_WEIGHTS_IN_TOKENS = 6
_OUTLIER = 1.5


class StepCost:
    def __init__(self, batch: int) -> None:
        self.share = self._usual_share = 1 / (batch + _WEIGHTS_IN_TOKENS)  # of a plain step
        self.plain_seconds = 0.0
        self._steps = 0
        self._drafted = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, drafted: int, seconds: float) -> None:
        if self._steps:
            seconds = min(seconds, _OUTLIER * self.plain_seconds * (1 + self.share * drafted))
        self._steps += 1
        weight = max(_SMOOTHING, 1 / self._steps)
        more, longer = drafted - self._drafted, seconds - self._seconds
        self._drafted += weight * more
        self._seconds += weight * longer
        self._variance = (1 - weight) * (self._variance + weight * more * more)
        self._covariance = (1 - weight) * (self._covariance + weight * more * longer)

        share = self.share + _FORGETTING * (self._usual_share - self.share)
        known = share * self._seconds / (1 + share * self._drafted)
        slope = (self._covariance + _STEADINESS * known) / (self._variance + _STEADINESS)
        # A draft is never free, and never dearer than a step of its own.
        least, most = (s * self._seconds / (1 + s * self._drafted) for s in (share / 2, 1.0))
        slope = min(max(slope, least), most)
        self.plain_seconds = self._seconds - slope * self._drafted
        self.share = max(slope / self.plain_seconds, self._usual_share / 32)
