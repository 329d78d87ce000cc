import { defineIngestSuite } from './suite.ts';

defineIngestSuite(async () => null);
