"""Windows for forecasting, over many series."""
