"""SSD's loss. How many priors it counts depends on the objects in the batch, so it runs on whole NumPy arrays."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, BlobVec
from caffelite.data.boxes import areas, overlaps
from caffelite.errors import require
from caffelite.layers.base import EagerLayer, register
from caffelite.layers.detection import coding
from caffelite.layers.detection.coding import MAX_CLASSES, Coding, Truth, values_of
from caffelite.layers.detection.suppression import highest, suppress
from caffelite.layers.labels import LossRules
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter, LossParameter
from caffelite.proto.caffe_pb2 import MultiBoxLossParameter as Settings

UNMATCHED, IGNORED = -1, -2  # in place of an object's number
LEAST_OVERLAP = 1e-6
LEAST_AREA = 1e-5  # of a box that takes part in suppression
MOST_LOSS = -np.log(np.finfo(np.float32).tiny)  # of one softmax


def _outside(boxes: Array) -> Array:
    return (boxes < 0) | (boxes > 1)


def _pair_off(shares: Array, matches: Array) -> None:
    """Give each object one prior of its own, from the highest overlap down. Ties go to the first prior."""

    def best_free(item: int) -> tuple[float, int, int]:
        free = np.where(matches == UNMATCHED, shares[item], 0)
        prior = int(free.argmax())
        return -float(free[prior]), prior, item

    waiting = sorted(map(best_free, range(len(shares))))
    while waiting and -waiting[0][0] > LEAST_OVERLAP:
        _, prior, item = heapq.heappop(waiting)
        if matches[prior] == UNMATCHED:
            matches[prior] = item
        else:
            heapq.heappush(waiting, best_free(item))


class Sample(NamedTuple):
    """What one image gives to the loss."""

    loss: float
    slots: Array  # of the matches, among the priors' sets of offsets
    offset_gradients: Array
    counted: Array  # the priors whose scores count
    score_gradients: Array


@register("MultiBoxLoss")
class MultiBoxLoss(EagerLayer):
    """Bottoms: offsets, scores, prior boxes, objects; and for RefineDet, its first stage's objectness and offsets."""

    traits = Trait.LOSS
    bottom_count = (4, 6)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.settings = settings = message.multibox_loss_param
        self.classes, self.background = settings.num_classes, settings.background_label_id
        self.coding = Coding(settings.code_type, not settings.encode_variance_in_target)
        self.box_sets = 1 if settings.share_location else self.classes
        self.mines = settings.mining_type != Settings.NONE
        self.softmax = settings.conf_loss_type == Settings.SOFTMAX
        # RefineDet's first stage tells objects from the background, whatever their labels.
        self.agnostic = settings.map_object_to_agnostic or (self.classes == 2 and settings.HasField("objectness_score"))
        self.normalization = LossRules(message.loss_param).mode
        # As in SSD, a part that gives no gradient is left out of the value too.
        self.offsets_count, self.scores_count = message.propagate_down[:2] or (True, True)
        coding.check_classes(self.classes, self.background)
        require(self.background < self.classes or not self.softmax, "background_label_id must be below num_classes")
        require(
            not self.agnostic or (self.classes, self.background) == (2, 0),
            "mapping objects to one class needs num_classes: 2 and background_label_id: 0",
        )
        require(settings.share_location or not self.mines, "share_location: false needs mining_type: NONE")
        require(settings.share_location or len(message.bottom) < 6, "refined priors need share_location: true")
        require(
            not settings.HasField("do_neg_mining") or settings.do_neg_mining == self.mines,
            "do_neg_mining contradicts mining_type; give mining_type alone",
        )
        require(0 <= settings.neg_pos_ratio < np.inf, "neg_pos_ratio must be finite, and at least 0")
        require(
            settings.sample_size > 0 or settings.mining_type != Settings.HARD_EXAMPLE, "sample_size must be above 0"
        )
        self._samples: dict[int, Sample] = {}
        self._divisor = 1

    def differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        self.priors = coding.count_priors(bottom[2].shape, needs_variances=True)
        require(self.priors, "there are no prior boxes")
        widths = {"offsets": 4 * self.box_sets, "scores": self.classes, "objectness scores": 2, "first offsets": 4}
        heads = zip(widths.items(), bottom[:2] + bottom[4:])
        coding.check_heads({what: (blob.shape, each) for (what, each), blob in heads}, self.priors, self.classes)
        coding.check_rows(bottom[3], 8, "the fourth bottom, which lists the objects,")
        top[0].resize(())

    def _match(self, boxes: Array, objects: Array) -> tuple[Array, Array]:
        """For each box: the object that it answers for, and its highest overlap with any."""
        shares, matches = overlaps(objects, boxes), np.full(self.priors, UNMATCHED)
        if self.settings.ignore_cross_boundary_bbox:
            matches[_outside(boxes).any(0)] = IGNORED
            shares[:, matches == IGNORED] = 0
        _pair_off(shares, matches)
        best = shares.max(0)
        if self.settings.match_type == Settings.PER_PREDICTION:
            near = (best >= self.settings.overlap_threshold) & (best > LEAST_OVERLAP) & (matches == UNMATCHED)
            matches[near] = shares[:, near].argmax(0)
        return matches, best

    def _match_sets(self, offsets: Array, priors: Array, truth: Truth) -> Array:
        """`_match` where each class has offsets of its own. The result is [priors, classes]."""
        matches = np.full((self.priors, self.classes), UNMATCHED)
        if self.settings.use_prior_for_matching:
            common = self._match(priors[0], truth.boxes)[0]
            matches[common >= 0, truth.labels[common[common >= 0]]] = common[common >= 0]
            return matches
        for label in np.unique(truth.labels):
            items = np.flatnonzero(truth.labels == label)
            own = self._match(self.coding.decode(offsets[:, label].T, priors), truth.boxes[:, items])[0]
            matches[own >= 0, label] = items[own[own >= 0]]
        return matches

    def _offset_losses(self, offsets: Array, priors: Array, objects: Array) -> tuple[Array, Array]:
        """The loss of each match, and its gradient."""
        settings = self.settings
        require((priors[1] > 0).all(), "the priors' variances must be above 0")
        errors = offsets - self.coding.encode(objects, priors)
        if settings.bp_inside:
            errors[_outside(priors[0] if settings.use_prior_for_matching else self.coding.decode(offsets, priors))] = 0
        if settings.encode_variance_in_target:  # SSD leaves this factor out of the gradient
            errors /= priors[1]
        slopes = errors.clip(-1, 1) if settings.loc_loss_type == Settings.SMOOTH_L1 else errors
        return (slopes * (errors - slopes / 2)).sum(0), slopes

    def _score_losses(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """The loss of each prior, and its probabilities. The arrays are [classes, priors]."""
        if self.softmax:
            shifted = scores - scores.max(0)
            powers = np.exp(shifted)
            totals = powers.sum(0)
            return np.minimum(np.log(totals) - shifted.sum(0, where=targets), MOST_LOSS), powers / totals
        small = np.exp(-np.abs(scores))
        losses = np.maximum(scores, 0) - scores * targets + np.log1p(small)
        return losses.sum(0), np.where(scores < 0, small, 1) / (1 + small)

    def _hardest(self, losses: Array, eligible: Array, count: int, offsets: Array, priors: Array) -> Array:
        """The priors with the highest losses."""
        places, nms = np.flatnonzero(eligible), self.settings.nms_param
        if not (self.settings.HasField("nms_param") and nms.nms_threshold > 0):
            return places[highest(losses[places], count)]
        places = places[np.argsort(-losses[places], kind="stable")[: nms.top_k if nms.top_k > 0 else None]]
        boxes = priors[0] if self.settings.use_prior_for_nms else self.coding.decode(offsets[:, 0].T, priors)
        places = places[areas(boxes[:, places]) >= LEAST_AREA]
        return places[suppress(boxes[:, places], np.zeros_like(places), nms.nms_threshold, count)]

    def _sample(self, truth: Truth, priors: Array, offsets: Array, scores: Array, *first_stage: Array) -> Sample:
        settings, offsets = self.settings, offsets.reshape(self.priors, self.box_sets, 4)
        anchors = self.coding.refine(first_stage[1].T, priors) if first_stage[1:] else priors
        if not len(truth.labels):
            matches = np.full((self.priors, 1), UNMATCHED)
        elif settings.share_location:
            boxes = anchors[0] if settings.use_prior_for_matching else self.coding.decode(offsets[:, 0].T, priors)
            matches, best = self._match(boxes, truth.boxes)
            matches = matches[:, None]
        else:
            matches = self._match_sets(offsets, priors, truth)
        matched, sets = np.nonzero(matches >= 0)
        objects = truth.where(matches[matched, sets])
        offset_losses, slopes = self._offset_losses(offsets[matched, sets].T, anchors[..., matched], objects.boxes)

        targets = np.zeros((self.classes, self.priors), bool)
        if self.softmax:  # a prior that answers for several classes takes the last
            labels = np.full(self.priors, -1)
            np.maximum.at(labels, matched, objects.labels)
            targets[np.where(labels < 0, self.background, labels), np.arange(self.priors)] = True
        else:  # without mining, SSD gives the background no target of 1
            targets[self.background : self.background + 1] = self.mines & (matches[:, 0] < 0)
            targets[objects.labels, matched] = True
        losses, probabilities = self._score_losses(scores.T.copy(), targets)

        counts = np.ones(self.priors, bool)
        if self.mines:
            ranked, counts = losses, matches[:, 0] >= 0
            eligible = (matches[:, 0] == UNMATCHED) & (best < settings.neg_overlap)
            wanted = int(np.float32(len(matched) * settings.neg_pos_ratio))
            if settings.mining_type == Settings.HARD_EXAMPLE:
                ranked = losses + np.bincount(matched, offset_losses, self.priors)
                counts[:], eligible[:], wanted = False, True, settings.sample_size
            if first_stage:
                eligible &= first_stage[0][:, 1] >= settings.objectness_score
            counts[self._hardest(ranked, eligible, wanted, offsets, priors)] = True
            counts &= matches[:, 0] != IGNORED
        kept, counted = counts[matched], np.flatnonzero(counts)
        loss = self.offsets_count * settings.loc_weight * offset_losses[kept].sum(dtype=float)
        return Sample(
            loss + self.scores_count * losses[counted].sum(dtype=float),
            (matched * self.box_sets + sets)[kept],
            settings.loc_weight * slopes.T[kept],
            counted,
            (probabilities[:, counted] - targets[:, counted]).T,
        )

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        images, priors = bottom[0].shape[0], coding.read_priors(bottom[2], self.priors).copy()
        truth = Truth.read(bottom[3], MAX_CLASSES if self.agnostic else self.classes, self.background)
        if self.agnostic:
            truth.labels[:] = 1
        if not self.settings.use_difficult_gt:
            truth = truth.where(~truth.difficult)
        heads = [values_of(blob, *blob.shape) for blob in bottom[:2] + bottom[4:]]
        self._samples = {}
        with np.errstate(all="ignore"):  # a net that diverges shows in the loss
            for image in range(images):
                own = truth.where(truth.images == image)
                if len(own.labels) or not self.mines:
                    self._samples[image] = self._sample(
                        own, priors, *(head[image].reshape(self.priors, -1) for head in heads)
                    )
        samples = self._samples.values()
        divisors: dict[int, int] = {
            LossParameter.VALID: sum(len(sample.slots) for sample in samples),
            LossParameter.FULL: images * self.priors,
            LossParameter.BATCH_SIZE: images,
            LossParameter.NONE: 1,
        }
        require(self.normalization in divisors, "normalization must be VALID, FULL, BATCH_SIZE or NONE")
        self._divisor = max(1, divisors[self.normalization])
        top[0].values.overwrite(())[...] = sum(sample.loss for sample in samples) / self._divisor

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        weight = top[0].diff / self._divisor
        for slot in np.flatnonzero(propagate_down):
            diff = bottom[slot].diff
            diff[...] = 0
            for image, sample in self._samples.items():
                if slot == 0:
                    diff[image].reshape(-1, 4)[sample.slots] = weight * sample.offset_gradients
                elif slot == 1:
                    diff[image].reshape(-1, self.classes)[sample.counted] = weight * sample.score_gradients
