"""The XLA adapter's part of triage: experiments that blame a stage, and reproducers."""
