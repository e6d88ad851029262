BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE alerts (
	worker VARCHAR(128) NOT NULL, 
	topic VARCHAR(32) NOT NULL, 
	opened DOUBLE NOT NULL, 
	cleared DOUBLE, 
	told BOOLEAN NOT NULL, 
	trouble TEXT NOT NULL, 
	PRIMARY KEY (worker, topic)
);
INSERT INTO "alerts" VALUES('sim-box','health',1.79820090582813072203e+09,NULL,1,'{"state":"failed","cause":"oom: CUDA out of memory. Tried to allocate #.","kind":"oom","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard."}');
CREATE TABLE box_tokens (
	id VARCHAR(32) NOT NULL, 
	worker VARCHAR(128) NOT NULL, 
	hash VARCHAR(64) NOT NULL, 
	created DOUBLE NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (hash)
);
INSERT INTO "box_tokens" VALUES('61d87be767fbc64f','sim-box','4fecf9cc59c1b1b9b7831321c84e61bee6db8b74024b5bbf78cc295a4ddd239f',1.79820090651975655554e+09);
CREATE TABLE curves (
	worker VARCHAR(128) NOT NULL, 
	runs TEXT NOT NULL, 
	PRIMARY KEY (worker)
);
INSERT INTO "curves" VALUES('sim-box','[{"output_tokens_per_second":140.698,"images_per_second":null,"concurrency":1,"rate":null,"succeeded":3,"failed":0,"errors":{},"duration":0.0853,"requests_per_second":35.1745,"prompt_tokens_per_second":9004.68,"goodput":35.1745,"client_bound":false,"ttft":{"count":3,"sum":0.0654312,"mean":0.0218104,"p50":0.0213883,"p90":0.02269,"p95":0.02269,"p99":0.02269},"tpot":{"count":3,"sum":0.0060236,"mean":0.0020079,"p50":0.0020962,"p90":0.0021134,"p95":0.0021134,"p99":0.0021134},"itl":{"count":9,"sum":0.0180709,"mean":0.0020079,"p50":0.0021277,"p90":0.0023243,"p95":0.0023243,"p99":0.0023243},"e2e":{"count":3,"sum":0.0850822,"mean":0.0283607,"p50":0.0282389,"p90":0.0286178,"p95":0.0286178,"p99":0.0286178}}]');
CREATE TABLE deliveries (
	number INTEGER NOT NULL, 
	webhook VARCHAR(64) NOT NULL, 
	created DOUBLE NOT NULL, 
	due DOUBLE NOT NULL, 
	attempts INTEGER NOT NULL, 
	notice TEXT NOT NULL, 
	PRIMARY KEY (number)
);
INSERT INTO "deliveries" VALUES(1,'317cfb9a70fd0935596e711f6a427c88eeda482931bf85cfe137293761941290',1.79820090593129420283e+09,1.79820090749801158908e+09,1,'{"id":"fb41294e305e4f3c","status":"firing","time":1798200905.9312942,"text":"sim-box is failed: oom: CUDA out of memory. Tried to allocate 412.00 MiB. Try: Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.","groups":[{"summary":"sim-box: oom","state":"failed","kind":"oom","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.","workers":["sim-box"],"first":1798200905.8281307,"last":1798200905.8281307}]}');
CREATE TABLE epochs (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, digest TEXT, recalibrate VARCHAR(32), retired DOUBLE, 
	PRIMARY KEY (worker, epoch)
);
INSERT INTO "epochs" VALUES('sim-box','83c82ee51d402811',3,'{"time":1798200905.797227,"began":1798200903.967663,"host":"sim-host","health":{"state":"failed","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB."},"since":1798200905.797227,"trouble":{"state":"failed","cause":"oom: CUDA out of memory. Tried to allocate #.","kind":"oom","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard."},"backend":"tgi","engine_version":"simulated","model":"simulated/chat-7b","labels":{"simulated":"true"},"starts":1,"load":{"running":null,"waiting":null,"kv_usage":null,"output_tokens_per_second":null},"load_is_calibration":true,"demand":{"requests_per_second":null,"output_tokens_per_second":null},"totals":[12,44,12],"p95":0.027146,"errors":1,"rating":{"rate":140.698,"concurrency":1,"spread":0.0071,"limited_by":"max_concurrency","time":1798200905.6143038,"engine_version":"simulated","twins":"2871efbb457f"},"ratings":[{"rate":140.698,"concurrency":1,"spread":0.0071,"limited_by":"max_concurrency","time":1798200905.6143038,"engine_version":"simulated","twins":"2871efbb457f"}],"curve":2663810324,"histograms":[29970015,36.0],"clues":{"cpus":2,"cpu_usage":0.228}}','836a234195978bf9',NULL);
CREATE TABLE events (
	worker VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	time DOUBLE NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (worker, epoch, sequence, kind)
);
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',1,'start',1.79820090396766304966e+09,'start 1');
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',1,'ready',1.79820090396766304966e+09,'ready after 1 ms (config 0 s, weights 1 ms, warmup 0 s, serve 0 s)');
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',1,'health',1.79820090396766304966e+09,'calibrating: measuring how much the engine can take');
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',2,'health',1.79820090578253817558e+09,'ok: serving');
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',2,'calibration',1.79820090578253817558e+09,'sustains 141 output tokens/s ±0.7% at concurrency 1 (256 tokens in, 4 out); --max-concurrency was reached');
INSERT INTO "events" VALUES('sim-box','83c82ee51d402811',3,'health',1.79820090579722690585e+09,'failed: oom: CUDA out of memory. Tried to allocate 412.00 MiB.');
CREATE TABLE histograms (
	worker VARCHAR(128) NOT NULL, 
	logged TEXT NOT NULL, 
	scraped TEXT NOT NULL, 
	PRIMARY KEY (worker)
);
INSERT INTO "histograms" VALUES('sim-box','{"e2e":{"first":-192,"counts":[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1,1,0,0,0,0,2,1,7],"sum":0.315088194},"queue":{"first":-448,"counts":[0,0,0,0,0,0,0,0,1,0,1,0,1,0,0,0,1,0,1,0,0,1,1,1,1,0,0,0,0,0,1,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1],"sum":0.001455504},"time_per_token":{"first":-256,"counts":[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,2,1,7,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,2],"sum":0.08978628}}','{}');
CREATE TABLE history (
	worker VARCHAR(128) NOT NULL, 
	minute BIGINT NOT NULL, 
	point TEXT NOT NULL, 
	PRIMARY KEY (worker, minute)
);
INSERT INTO "history" VALUES('sim-box',29970015,'{"time":1798200905.797227,"epoch":"83c82ee51d402811","phase":"failed","health":"failed","requests":{"finished":12,"prompt_tokens":null,"output_tokens":44,"calibration":12},"load":{"running":null,"waiting":null,"kv_usage":null,"output_tokens_per_second":null},"errors":{"oom":1},"demand":{"requests_per_second":null,"output_tokens_per_second":null},"load_is_calibration":true}');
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
INSERT INTO "incidents" VALUES('sim-box','83c82ee51d402811',1,1.79820090579721784595e+09,'oom',1,1,0,'CUDA out of memory. Tried to allocate 412.00 MiB.','Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.','["Method Decode encountered an error","CUDA out of memory. Tried to allocate 412.00 MiB.","Shard 0 crashed"]');
CREATE TABLE own_tokens (
	role VARCHAR(16) NOT NULL, 
	token TEXT NOT NULL, 
	PRIMARY KEY (role)
);
CREATE TABLE silences (
	id VARCHAR(32) NOT NULL, 
	"match" TEXT NOT NULL, 
	until DOUBLE NOT NULL, 
	comment TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "silences" VALUES('02d66c710bfe99de','other-*',1.79820096652480483061e+09,'');
CREATE TABLE switches (
	name VARCHAR(32) NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "switches" VALUES('calibration_paused');
CREATE TABLE "workers" (
	id VARCHAR(128) NOT NULL, 
	epoch VARCHAR(128) NOT NULL, 
	sequence BIGINT NOT NULL, 
	first_seen DOUBLE NOT NULL, 
	last_seen DOUBLE NOT NULL, 
	report_interval DOUBLE NOT NULL, 
	status TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "workers" VALUES('sim-box','83c82ee51d402811',3,1.79820090397000479699e+09,1.79820090579946923253e+09,600.0,'{"backend":"tgi","engine_version":"simulated","model":"simulated/chat-7b","phase":"failed","starts":1,"startup":{"stage":null,"waiting_on":[],"seconds":0.001,"progress":null,"ranks":2,"stages":[{"name":"config","seconds":0.0},{"name":"weights","seconds":0.001},{"name":"warmup","seconds":0.0},{"name":"serve","seconds":0.0}]},"capacity":{"kv_tokens":16384,"context_tokens":4096,"prefill_tokens":null,"concurrency":128},"load":{"running":null,"waiting":null,"kv_usage":null,"output_tokens_per_second":null},"requests":{"finished":12,"prompt_tokens":null,"output_tokens":44,"calibration":12},"latency":{"e2e":{"count":12,"sum":0.315088194,"mean":0.026257349,"p50":0.027146,"p90":0.027146,"p95":0.027146,"p99":0.027146},"queue":{"count":12,"sum":0.001455504,"mean":0.000121292,"p50":0.000095154,"p90":0.00011817,"p95":0.00042415,"p99":0.00042415},"ttft":null,"tpot":null,"time_per_token":{"count":12,"sum":0.08978628,"mean":0.00748219,"p50":0.0067865,"p90":0.011413,"p95":0.011413,"p99":0.011413}},"errors":{"oom":1},"failure":{"kind":"oom","message":"CUDA out of memory. Tried to allocate 412.00 MiB.","hint":"Lower --max-batch-prefill-tokens, --max-total-tokens or --cuda-memory-fraction, or use --quantize or a higher --num-shard.","evidence":["Method Decode encountered an error","CUDA out of memory. Tried to allocate 412.00 MiB.","Shard 0 crashed"]},"lines":{"read":22,"unreadable":0,"oversized":0,"gaps":0},"settings":{"num_shard":2},"advice":[],"id":"sim-box","agent_version":"0.1.0","labels":{"simulated":"true"},"host":{"name":"sim-host","cpus":2,"memory_total":25273536512,"memory_available":24723120128,"cpu_usage":0.228,"disk_total":270553174016,"disk_free":69883908096},"gpus":null,"process":{"pid":21221,"processes":4,"cpu_cores":0.47,"memory":231165952},"gpu_probes":[],"price_per_hour":null,"advertise_url":null,"health":{"state":"failed","reason":"oom: CUDA out of memory. Tried to allocate 412.00 MiB."},"calibration":{"runs":[],"sustained":{"output_tokens_per_second":140.698,"images_per_second":null,"concurrency":1,"limited_by":"max_concurrency","repeats":[140.698,141.032,139.153],"spread":0.0071,"prompt_tokens_per_second":9004.68},"error":null,"model":"simulated/chat-7b","workload":{"input_tokens":256,"output_tokens":4},"time":1798200905.6143038,"fingerprint":"8820eb3327d3d895","stale":false,"slo_ttft":null,"slo_tpot":null,"throttle_reasons":[]},"calibration_note":"the engine is not serving","load_is_calibration":true,"last_request":null,"sources":{"capacity.kv_tokens":"log","capacity.context_tokens":"log","capacity.prefill_tokens":null,"capacity.concurrency":"log","load.running":null,"load.waiting":null,"load.kv_usage":null,"load.output_tokens_per_second":null,"requests.finished":"log","requests.prompt_tokens":null,"requests.output_tokens":"log","latency.e2e":"log","latency.queue":"log","latency.ttft":null,"latency.tpot":null,"latency.time_per_token":"log"},"warnings":[]}');
CREATE INDEX ix_history_minute ON history (minute);
CREATE INDEX ix_incidents_time ON incidents (time);
CREATE INDEX ix_events_time ON events (time);
COMMIT;
