// Preloaded into every process of the release. It changes nothing that is stored, except the host name.
const { ChildProcess } = require('node:child_process');
const { writeFileSync } = require('node:fs');
const { serialize } = require('node:v8');

require('node:os').hostname = () => 'fixture-host';
require('node:module').syncBuiltinESMExports();

// The script runs both in a release and in the current build, whose RPC message spells these fields differently.
const getContext = (plan) => plan.plannerContext ?? plan.facts;
const getSplitSets = (context) => context.splitSets ?? context.listings;

function findPlan(value, depth = 0) {
  if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value) || depth > 4) return undefined;
  if (value.graph && getContext(value)?.hasSpool) return value;
  return Object.values(value)
    .map((field) => findPlan(field, depth + 1))
    .find(Boolean);
}

// A spool's digest covers its absolute path, so a test that relocates it needs the digest's other inputs.
const { emit } = ChildProcess.prototype;
ChildProcess.prototype.emit = function (event, ...args) {
  const plan = event === 'message' && findPlan(args[0]);
  if (plan) writeFileSync('spool-plan.v8', serialize([plan.graph, getSplitSets(getContext(plan))]));
  return emit.call(this, event, ...args);
};
