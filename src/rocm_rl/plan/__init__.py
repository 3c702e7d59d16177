"""Settings, host and catalogue in; the `Plan` out. Imports no heavy package."""
