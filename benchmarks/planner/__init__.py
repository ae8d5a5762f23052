"""The timings behind the GPU planner's cost profile. From `benchmarks`, on the GPU and then anywhere:

python -m planner.measure planner/h200.csv
python -m planner.fit planner/h200.csv ../src/ostinato/backends/triton/profiles/h200.json
"""
