"""Who gets in: trust levels, known callers, invites and payments."""

from connectonion.trust.admission import Offer, Trust
from connectonion.trust.onboarding import OnboardingRefused
from connectonion.trust.payment import PaymentVerifier

__all__ = ["Offer", "OnboardingRefused", "PaymentVerifier", "Trust"]
