import { defineIngestSuite } from '../e2e/ingest/suite.ts';
import { createDatabase } from './support.ts';

defineIngestSuite(createDatabase);
