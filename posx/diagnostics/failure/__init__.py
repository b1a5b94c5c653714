"""Why a trained run fails past its training length."""
