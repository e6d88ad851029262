PRAGMA user_version = 0;
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE epochs (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	PRIMARY KEY (worker, epoch)
);
INSERT INTO "epochs" VALUES('sim-box','807823115c78375e',3);
CREATE TABLE history (
	worker VARCHAR(128) NOT NULL, 
	minute BIGINT NOT NULL, 
	point TEXT NOT NULL, 
	PRIMARY KEY (worker, minute)
);
INSERT INTO "history" VALUES('sim-box',29969857,'{"time":1798191441.2764993,"epoch":"807823115c78375e","phase":"failed","health":"failed","requests":{"finished":6,"prompt_tokens":null,"output_tokens":20,"calibration":6},"load":{"running":null,"waiting":null,"kv_usage":null,"output_tokens_per_second":null},"errors":{"oom":1}}');
CREATE TABLE incidents (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	number BIGINT NOT NULL, 
	time DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	fatal BOOLEAN NOT NULL, 
	count BIGINT NOT NULL, 
	historical BOOLEAN NOT NULL, 
	message TEXT NOT NULL, 
	hint TEXT NOT NULL, 
	evidence TEXT NOT NULL, 
	PRIMARY KEY (worker, epoch, number)
);
INSERT INTO "incidents" VALUES('sim-box','807823115c78375e',1,1.7981914412764875889e+09,'oom',1,1,0,'CUDA out of memory. Tried to allocate 412.00 MiB.','Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.','["Method Decode encountered an error","CUDA out of memory. Tried to allocate 412.00 MiB.","Shard 0 crashed"]');
CREATE TABLE own_tokens (
	role VARCHAR(16) NOT NULL, 
	token TEXT NOT NULL, 
	PRIMARY KEY (role)
);
CREATE TABLE workers (
	id VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	first_seen DOUBLE NOT NULL, 
	last_seen DOUBLE NOT NULL, 
	report_interval DOUBLE NOT NULL, 
	status TEXT NOT NULL, 
	histograms TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "workers" VALUES('sim-box','807823115c78375e',3,1.79819144026760673526e+09,1.79819144127849531175e+09,600.0,'{"backend":"tgi","engine_version":"simulated","model":"simulated/chat-7b","phase":"failed","starts":1,"startup":{"stage":null,"waiting_on":[],"seconds":0.001,"progress":null,"ranks":2,"stages":[{"name":"config","seconds":0.0},{"name":"weights","seconds":0.001},{"name":"warmup","seconds":0.0},{"name":"serve","seconds":0.0}]},"capacity":{"kv_tokens":16384,"context_tokens":4096,"prefill_tokens":null,"concurrency":128},"load":{"running":null,"waiting":null,"kv_usage":null,"output_tokens_per_second":null},"requests":{"finished":6,"prompt_tokens":null,"output_tokens":20,"calibration":6},"latency":{"e2e":{"count":6,"sum":0.153258732,"mean":0.025543122,"p50":0.026564,"p90":0.027146,"p95":0.027146,"p99":0.027146},"queue":{"count":6,"sum":0.000313858,"mean":0.00005231,"p50":0.000036687,"p90":0.0001234,"p95":0.0001234,"p99":0.0001234},"ttft":null,"tpot":null,"time_per_token":{"count":6,"sum":0.049841922,"mean":0.008306987,"p50":0.006641,"p90":0.011663,"p95":0.011663,"p99":0.011663}},"errors":{"oom":1},"failure":{"kind":"oom","message":"CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.","evidence":["Method Decode encountered an error","CUDA out of memory. Tried to allocate 412.00 MiB.","Shard 0 crashed"]},"lines":{"read":16,"unreadable":0,"oversized":0,"gaps":0},"settings":{"num_shard":2},"advice":[],"id":"sim-box","agent_version":"0.1.0","labels":{"simulated":"true"},"host":{"name":"sim-host","cpus":2,"memory_total":25273536512},"gpus":null,"health":{"state":"failed","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB."},"calibration":{"runs":[{"concurrency":1,"rate":null,"succeeded":3,"failed":0,"errors":{},"duration":0.0877,"requests_per_second":34.223,"prompt_tokens_per_second":8761.16,"output_tokens_per_second":136.893,"goodput":34.223,"client_bound":false,"ttft":{"count":3,"sum":0.068655719,"mean":0.02288524,"p50":0.022827,"p90":0.023327,"p95":0.023327,"p99":0.023327},"tpot":{"count":3,"sum":0.005917412,"mean":0.001972471,"p50":0.0018907,"p90":0.0021531,"p95":0.0021531,"p99":0.0021531},"itl":{"count":9,"sum":0.017752237,"mean":0.001972471,"p50":0.0022977,"p90":0.0034675,"p95":0.0034675,"p99":0.0034675},"e2e":{"count":3,"sum":0.087385955,"mean":0.029128652,"p50":0.029603,"p90":0.029603,"p95":0.029603,"p99":0.029603}}],"sustained":{"concurrency":1,"output_tokens_per_second":136.893,"limited_by":"max_concurrency"},"error":null,"model":"simulated/chat-7b","workload":{"input_tokens":256,"output_tokens":4},"time":1798191440.8885527,"fingerprint":"8820eb3327d3d895","stale":false},"calibration_note":"the engine is not serving","sources":{"capacity.kv_tokens":"log","capacity.context_tokens":"log","capacity.prefill_tokens":null,"capacity.concurrency":"log","load.running":null,"load.waiting":null,"load.kv_usage":null,"load.output_tokens_per_second":null,"requests.finished":"log","requests.prompt_tokens":null,"requests.output_tokens":"log","latency.e2e":"log","latency.queue":"log","latency.ttft":null,"latency.tpot":null,"latency.time_per_token":"log"},"warnings":[]}','{"e2e":{"buckets":{"-173":2,"-166":1,"-167":3},"sum":0.15325873199999998},"queue":{"buckets":{"-477":1,"-478":1,"-415":1,"-458":1,"-471":1,"-465":1},"sum":0.00031385800000000003},"time_per_token":{"buckets":{"-205":2,"-231":4},"sum":0.049841922}}');
CREATE INDEX ix_history_minute ON history (minute);
CREATE INDEX ix_incidents_time ON incidents (time);
COMMIT;
