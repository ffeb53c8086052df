"""Offline evaluation: ranking metrics, the table of test results, the HTML report and a LightGBM baseline."""
